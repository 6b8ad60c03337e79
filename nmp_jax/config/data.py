"""From a config to the corpus that it names."""

from data_pipeline import Corpus, load_corpus
from nmp_jax.config.schema import Config


def load_data(config: Config) -> Corpus:
    data = config.data
    return load_corpus(data.source, data.filters if config.task == "dynamics" else data.roll)
