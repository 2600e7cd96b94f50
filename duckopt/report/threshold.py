from duckopt.fit.finalize.class_threshold import with_threshold

__all__ = ["with_threshold"]
