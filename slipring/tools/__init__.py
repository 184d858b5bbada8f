"""Commands that read a run or a config and end: evaluation, export, plots and the doctor."""
