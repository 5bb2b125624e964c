"""The log of a step's calls, and running them again without changing the job."""
