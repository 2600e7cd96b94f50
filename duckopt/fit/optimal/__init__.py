"""The optimal search: its problem, multi-start schedule, checkpoints and warm start."""
