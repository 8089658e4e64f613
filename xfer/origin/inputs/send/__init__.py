"""One-off sends: choose the files, ask what each sink lacks, and order the rest."""
