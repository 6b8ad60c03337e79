"""A whole recurrent layer as two kernels, forward and backward, with all of its products."""

import contextlib
import dataclasses
from collections.abc import Sequence

from nmp_jax.scan.cpu import sparse
from nmp_jax.scan.cpu.chunks import GROUP, Chunk, Row, chunk_scratch, chunks, groups
from nmp_jax.scan.cpu.code import INT32, Code, Int, Lanes, Pointer, round_up, zero_outside
from nmp_jax.scan.cpu.instruction_sets import InstructionSet
from nmp_jax.scan.cpu.launch import LINE, Job
from nmp_jax.scan.cpu.products import (
    Panels,
    Rows,
    clear,
    float_rows,
    multiply,
    pack,
    pack_transposed,
    panels_size,
    rows_size,
    stage,
    staged_rows,
    unstage,
)
from nmp_jax.scan.cpu.vector_math import on_vectors
from nmp_jax.scan.wiring import Wiring

DENSE, SPARSE, PROJECTED = range(3)  # how the inputs become the input product
_WAYS = 2  # registers of units that go through the cell together


def saved_words(isa: InstructionSet, wiring: Wiring, units: int) -> int:
    """Returns the size of what one step of one sequence saves for the backward kernel."""
    width = round_up(units, isa.lanes)
    return (wiring.terms + 1) * width // isa.per_word + len(wiring.read) * width


def scratch(isa: InstructionSet, wiring: Wiring, sizes: dict[str, int]) -> dict[str, int]:
    """Returns what either kernel needs. Memory that a call does not use is never touched."""
    units, features, chunk = (
        round_up(sizes["units"], isa.lanes),
        sizes["features"],
        sizes["chunk_rows"],
    )
    gates, terms = wiring.cell.gates * units, wiring.terms * units
    listed = min(GROUP, sizes["batch"]) * (sizes["mode"] == SPARSE)
    frames = sizes["steps"] + sizes["window"] - 1
    return chunk_scratch(chunk) | {
        "staged_weights": rows_size(max(features, units), gates),
        "input_panels": max(panels_size(isa, features, gates), panels_size(isa, gates, features)),
        "recurrent_panels": max(panels_size(isa, units, gates), panels_size(isa, gates, units)),
        "staged_inputs": rows_size(chunk, features),
        "staged_hidden": rows_size(chunk, units),
        "chunk_terms": rows_size(chunk, terms),
        "step_product": rows_size(GROUP, gates),
        "entries": listed * frames * sizes["keys"] * sparse.ENTRY_WORDS,
        "entry_bounds": listed * frames + 1,
        "term_panels": panels_size(isa, chunk, terms),
        "left_panels": panels_size(isa, chunk, max(features, units)),
        "input_sums": rows_size(features, gates),
        "recurrent_sums": rows_size(units, gates),
        "bias_sums": terms,
        "lists": rows_size(features if listed else 0, chunk * sparse.ENTRY_WORDS),
        "list_counts": features,
    }


@dataclasses.dataclass
class _Layer:
    """Where a job finds things. In working memory, each gate is padded to whole vectors.

    A row of terms has first those that only the input product enters, and last those that only the
    recurrent product enters, so that each product's terms are neighbours.
    """

    wiring: Wiring
    code: Code
    job: Job

    def __post_init__(self) -> None:
        wiring, job, gates = self.wiring, self.job, self.wiring.cell.gates
        order = [*wiring.apart, *(t for t in range(wiring.terms) if t not in wiring.apart)]
        self.width = round_up(job.units, self.code.isa.lanes)
        self.gates_width, self.terms_width = gates * self.width, wiring.terms * self.width
        self.term_columns = [order.index(t) * self.width for t in range(wiring.terms)]
        self.first_recurrent = len(wiring.apart) * self.width
        self.input_columns = self.term_columns[:gates]
        self.recurrent_columns = [
            self.term_columns[t] - self.first_recurrent for t in wiring.recurrent_terms
        ]
        self.sparse_width = round_up(self.gates_width, self.code.isa.lanes * self.code.isa.per_word)
        self.frames = job.steps + job.window - 1
        self.inputs = Rows(job.inputs, job.keys)
        self.weights = staged_rows(job.staged_weights, self.gates_width)
        self.staged_inputs = staged_rows(job.staged_inputs, job.features)
        self.hidden = staged_rows(job.staged_hidden, self.width)

    def when(self, mode: int) -> contextlib.AbstractContextManager[None]:
        return self.code.when(self.job.mode.equals(mode))

    def gate_by_gate(self, matrix: Pointer) -> list[Rows]:
        gates, units = self.wiring.cell.gates, self.job.units
        return [Rows(matrix + g * units, gates * units) for g in range(gates)]

    def stage_weights(self, matrix: Pointer, rows: Int, columns: Sequence[Int]) -> Rows:
        for gate, column in zip(self.gate_by_gate(matrix), columns, strict=True):
            stage(self.code, gate, self.weights.below(0, column), rows, self.job.units)
        return self.weights

    def unstage_gates(self, sums: Rows, matrix: Pointer, rows: Int, columns: Sequence[Int]) -> None:
        for gate, column in zip(self.gate_by_gate(matrix), columns, strict=True):
            unstage(self.code, sums.below(0, column), gate, rows, self.job.units)

    def stage_inputs(self, chunk: Chunk) -> Rows:
        with chunk.rows() as row:
            own = self.staged_inputs.below(row.index)
            stage(self.code, self.inputs.below(row.place), own, 1, self.job.features)
        return self.staged_inputs

    def states(self, array: Pointer, sequence: Int) -> list[Rows]:
        job, states = self.job, range(self.wiring.cell.states)
        return [Rows(array, job.units).below(s * job.batch + sequence) for s in states]

    def copy_states(self, source: Pointer, copy: Pointer, first: Int, count: Int) -> None:
        for old, new in zip(self.states(source, first), self.states(copy, first), strict=True):
            with self.code.vectors(count * self.job.units) as (offset, lanes):
                (new.start + offset).store((old.start + offset).load(lanes), lanes)

    def saved(self, row: Row, unit: Int) -> list[Pointer]:
        """Returns the addresses of a row's states that are read, its terms, and its first state."""
        read, start = len(self.wiring.read), self.job.saved + row.place * self.job.saved_words
        operands = (start + read * self.width).to(self.code.operand)
        places = [start + i * self.width for i in range(read)]
        places += [operands + i * self.width for i in range(self.wiring.terms + 1)]
        return [place + unit for place in places]

    def list_nonzeros(self, first: Int, count: Int) -> None:
        job, bounds = self.job, self.job.entry_bounds.to(INT32)
        bounds[0] = 0
        with self.code.loop(count) as n:
            sequence = Rows(self.inputs.at(first + n), job.batch * job.keys)
            frames = (job.lengths[first + n] + job.window - 1).at_most(self.frames)
            frames = (frames > 0).choose(frames, 0)
            own = bounds + n * self.frames
            sparse.list_nonzeros(self.code, sequence, frames, job.keys, job.entries.to(INT32), own)
            own[self.frames] = own[frames]

    def nonzeros(self, row: Row, first: Int) -> sparse.Entries:
        job = self.job
        bounds = job.entry_bounds.to(INT32) + ((row.sequence - first) * self.frames + row.time)
        start = job.entries.to(INT32) + bounds[0] * sparse.ENTRY_WORDS
        return sparse.Entries(start, bounds[job.window] - bounds[0], row.time * job.keys)


def forward(wiring: Wiring, code: Code, job: Job) -> None:
    layer = _Layer(wiring, code, job)
    recurrent, matrix = (
        Panels(job.recurrent_panels, job.units),
        Panels(job.input_panels, job.features),
    )
    layer.stage_weights(job.recurrent, job.units, layer.recurrent_columns)
    pack(code, layer.weights, recurrent, layer.gates_width)
    layer.stage_weights(job.matrix, job.features, layer.input_columns)
    with layer.when(DENSE):
        pack(code, layer.weights, matrix, layer.gates_width)
    drive = float_rows(job.chunk_terms, layer.gates_width)
    from_state = float_rows(job.step_product, layer.gates_width)

    with groups(code, job) as group:
        layer.copy_states(job.initial, job.final, *group)
        with layer.when(SPARSE):
            layer.list_nonzeros(*group)
        with chunks(code, job, group, job.reverse[0], job.outputs, job.units) as chunk:
            with layer.when(DENSE):
                multiply(layer.stage_inputs(chunk), matrix, drive, chunk.count, layer.gates_width)
            with layer.when(SPARSE), chunk.rows() as row:
                entries, own = layer.nonzeros(row, group[0]), drive.at(row.index)
                sparse.sum_rows(code, entries, layer.weights, own, layer.sparse_width, 0)
            with layer.when(PROJECTED), chunk.rows() as row:
                given = layer.gate_by_gate(layer.inputs.at(row.place))
                for gate, column in zip(given, layer.input_columns, strict=True):
                    stage(code, gate, drive.below(row.index, column), 1, job.units)

            with chunk.steps() as (first, count):
                with chunk.rows(first, count) as row, code.vectors(job.units) as (unit, lanes):
                    hidden = layer.states(job.final, row.sequence)[0].at(0, unit).load(lanes)
                    layer.hidden.at(row.index - first, unit).store(hidden)
                multiply(layer.hidden, recurrent, from_state, count, layer.gates_width)
                with chunk.rows(first, count) as row:
                    for unit, lanes in code.wide_vectors(job.units, _WAYS):
                        products = drive.at(row.index, unit), from_state.at(row.index - first, unit)
                        _step(layer, row, unit, lanes, *products)


def _step(
    layer: _Layer,
    row: Row,
    unit: Int,
    lanes: Lanes | None,
    from_input: Pointer,
    from_state: Pointer,
) -> None:
    wiring, code, job = layer.wiring, layer.code, layer.job
    terms = [(job.biases + (t * job.units + unit)).load(lanes) for t in range(wiring.terms)]
    for gate, term in enumerate(wiring.recurrent_terms):
        terms[gate] += (from_input + layer.input_columns[gate]).load()
        terms[term] += (from_state + layer.recurrent_columns[gate]).load()
    places = [rows.at(0, unit) for rows in layer.states(job.final, row.sequence)]
    state = [place.load(lanes) for place in places]
    with code.when(job.saved_words):
        values = *(state[i] for i in wiring.read), *terms, state[0]
        for place, value in zip(layer.saved(row, unit), values, strict=True):
            place.store(value)
    state = on_vectors(code, wiring.traces[0], [*state, *terms])
    for place, value in zip(places, state, strict=True):
        place.store(value, lanes)
    Rows(job.outputs, job.units).at(row.place, unit).store(state[0], lanes)


def backward(wiring: Wiring, code: Code, job: Job) -> None:
    layer = _Layer(wiring, code, job)
    recurrent, matrix = (
        Panels(p, layer.gates_width) for p in (job.recurrent_panels, job.input_panels)
    )
    layer.stage_weights(job.recurrent, job.units, layer.recurrent_columns)
    pack_transposed(code, layer.weights, recurrent, job.units)
    with code.when(job.d_inputs_width):
        layer.stage_weights(job.matrix, job.features, layer.input_columns)
        pack_transposed(code, layer.weights, matrix, job.features)
    d_terms = staged_rows(job.chunk_terms, layer.terms_width)
    d_hidden = float_rows(job.step_product, layer.width)
    d_matrix, d_recurrent = (
        float_rows(p, layer.gates_width) for p in (job.input_sums, job.recurrent_sums)
    )
    clear(code, d_matrix.start, d_matrix.stride * job.features)
    clear(code, d_recurrent.start, d_recurrent.stride * job.units)
    clear(code, job.bias_sums, layer.terms_width)

    with groups(code, job) as group:
        layer.copy_states(job.d_final, job.d_initial, *group)
        with layer.when(SPARSE):
            layer.list_nonzeros(*group)
        backwards = 1 - job.reverse[0]
        with chunks(code, job, group, backwards, job.d_inputs, job.d_inputs_width) as chunk:
            with chunk.steps() as (first, count):
                with chunk.rows(first, count) as row:
                    _prefetch_next_step(layer, row, 2 * job.reverse[0] - 1)
                    for unit, lanes in code.wide_vectors(job.units, _WAYS):
                        _step_back(layer, row, unit, lanes, d_terms.at(row.index, unit))
                own = d_terms.below(first, layer.first_recurrent)
                multiply(own, recurrent, d_hidden, count, job.units)
                with chunk.rows(first, count) as row, code.vectors(job.units) as (unit, lanes):
                    d_first = layer.states(job.d_initial, row.sequence)[0].at(0, unit)
                    d_first.add(d_hidden.at(row.index - first, unit).load(), lanes)

            left, right = Panels(job.left_panels, chunk.count), Panels(job.term_panels, chunk.count)
            pack(code, d_terms, right, layer.terms_width)
            pack(code, layer.hidden, left, job.units)
            of_recurrent = right.right_of(layer.first_recurrent)
            multiply(left, of_recurrent, d_recurrent, job.units, layer.gates_width, add=1)
            with layer.when(DENSE):
                pack(code, layer.stage_inputs(chunk), left, job.features)
                multiply(left, right, d_matrix, job.features, layer.gates_width, add=1)
            with layer.when(SPARSE):
                _add_sparse_gradient(layer, chunk, group[0], d_terms, d_matrix)
            with code.when(job.d_inputs_width):
                _store_d_inputs(layer, chunk, d_terms, matrix)

    layer.unstage_gates(d_matrix, job.d_matrix, job.features, layer.input_columns)
    layer.unstage_gates(d_recurrent, job.d_recurrent, job.units, layer.recurrent_columns)
    for term, column in enumerate(layer.term_columns):
        own = float_rows(job.bias_sums + column, job.units)
        unstage(code, own, Rows(job.d_biases, job.units).below(term), 1, job.units)


def _prefetch_next_step(layer: _Layer, row: Row, direction: Int) -> None:
    """What the forward kernel saved has left the cache. An address past the end does no harm."""
    job, place = layer.job, row.place + direction * layer.job.batch
    for array, words in (job.saved, job.saved_words), (job.d_outputs, job.units):
        with layer.code.loop(words, step=LINE) as word:
            (array + (place * words + word)).prefetch()


def _step_back(layer: _Layer, row: Row, unit: Int, lanes: Lanes | None, d_terms: Pointer) -> None:
    wiring, code, job = layer.wiring, layer.code, layer.job
    *saved, hidden = (place.load() for place in layer.saved(row, unit))
    layer.hidden.at(row.index, unit).store(hidden)
    places = [rows.at(0, unit) for rows in layer.states(job.d_initial, row.sequence)]
    d_next = [place.load(lanes) for place in places]
    d_next[0] += Rows(job.d_outputs, job.units).at(row.place, unit).load(lanes)
    gradients = on_vectors(code, wiring.traces[1], [*saved, *d_next])
    for place, value in zip(places, gradients, strict=False):
        place.store(value, lanes)
    # The cell may make NaN of the padded units, and the products would spread it.
    real = (zero_outside(lanes, value) for value in gradients[len(places) :])
    for column, value in zip(layer.term_columns, real, strict=True):
        (d_terms + column).store(value)
        (job.bias_sums + (column + unit)).add(value)


def _add_sparse_gradient(
    layer: _Layer, chunk: Chunk, first: Int, d_terms: Rows, sums: Rows
) -> None:
    """Each input gathers the rows in which it is not zero, so its sum is stored once a chunk."""
    code, job = layer.code, layer.job
    lists = float_rows(job.lists.to(INT32), job.chunk_rows * sparse.ENTRY_WORDS)
    counts = job.list_counts.to(INT32)
    clear(code, job.list_counts, job.features)
    with chunk.rows() as row:
        sparse.file_by_index(layer.nonzeros(row, first), row.index, lists, counts)
    with code.loop(job.features) as feature, code.when(counts[feature]):
        entries = sparse.Entries(lists.at(feature), counts[feature], code.integer(0))
        sparse.sum_rows(code, entries, d_terms, sums.at(feature), layer.sparse_width, 1)


def _store_d_inputs(layer: _Layer, chunk: Chunk, d_terms: Rows, transposed: Panels) -> None:
    code, job = layer.code, layer.job
    d_inputs, product = (
        Rows(job.d_inputs, job.d_inputs_width),
        float_rows(job.staged_inputs, job.features),
    )
    with layer.when(PROJECTED), chunk.rows() as row:
        layer.unstage_gates(
            d_terms.below(row.index), d_inputs.at(row.place), 1, layer.input_columns
        )
    with code.when(job.features):
        multiply(d_terms, transposed, product, chunk.count, job.features)
        with chunk.rows() as row:
            unstage(code, product.below(row.index), d_inputs.below(row.place), 1, job.features)
