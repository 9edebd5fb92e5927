"""Reads the findings in a result of `verify`."""


def fault_codes(verification):
    return {finding.code for finding in verification.findings if finding.severity == "fault"}


def warning_codes(verification):
    return {finding.code for finding in verification.findings if finding.severity == "warning"}
