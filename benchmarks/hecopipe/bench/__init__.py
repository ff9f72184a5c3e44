"""HeCoPipe's benchmarks, run by `hecopipe bench` or as `python -m hecopipe.bench.NAME`.

Their Python names are not part of the public interface.
"""
