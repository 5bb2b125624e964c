"""Train at full speed, and on an alarm rewind the step and run it again under the tracer."""
