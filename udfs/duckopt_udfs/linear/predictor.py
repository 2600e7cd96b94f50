"""Moved to `duckopt_udfs.predictor`."""

from duckopt_udfs.predictor import predict_linear

weigh = predict_linear
