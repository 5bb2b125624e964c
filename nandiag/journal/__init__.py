"""Keep the files that a script changes while a fix is tested, and put them back afterwards.

There is one rule: no version of a file is ever destroyed. A file is copied before the script may
change it, and what stands in its place afterwards is moved aside before the copy goes back. The
order of the steps is such that the process may be killed between any two, and can begin again.
"""
