"""Options, output and exit codes. A command is imported when it runs, so that help is quick."""
