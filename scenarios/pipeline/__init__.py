"""A scenario of a pipeline session: rollbacks, a commit, archiving and reading back."""
