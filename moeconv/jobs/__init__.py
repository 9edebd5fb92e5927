"""What users ask for. Each job is a function that returns a report, and a command."""
