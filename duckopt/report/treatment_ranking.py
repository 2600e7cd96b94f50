from duckopt.fit.policy.ranking import ranking_table

__all__ = ["ranking_table"]
