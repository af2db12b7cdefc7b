"""The models, each written once over the operator interface."""
