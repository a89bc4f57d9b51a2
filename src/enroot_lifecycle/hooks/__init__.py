"""The prolog and the epilog.

They run for every job, so all that their usual path imports keeps to a few cheap modules of the standard
library; a test holds the list. Anything else is imported at the point where a job turns out to need it.
"""
