"""Records to tables, lines, JSON, CSV, Markdown, JUnit and plots."""
