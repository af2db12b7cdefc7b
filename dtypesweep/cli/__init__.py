"""Options, output and exit codes. Jobs are imported when they run, so that help is quick."""
