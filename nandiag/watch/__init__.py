"""Train at full speed, and on an alarm run the step again under the tracer."""
