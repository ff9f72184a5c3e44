"""Pipeline parallelism: training one replica that is split into stages."""
