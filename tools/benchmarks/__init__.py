"""The parts of tools/benchmark.py. Only `plan` and `side_jaxdialog` import jaxdialog, which the peers' Python lacks."""
