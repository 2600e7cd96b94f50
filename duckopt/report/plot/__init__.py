"""Pictures of a model. Each is drawn once, as shapes, and then written in any format."""
