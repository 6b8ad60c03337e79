"""Gap filling: from the steps heard so far, predict the next few."""
