"""Reads the findings in a result of `verify`."""

from tests.support.zoo import UNSERVED


def fault_codes(verification):
    return {finding.code for finding in verification.findings if finding.severity == "fault"}


def warning_codes(verification):
    return {finding.code for finding in verification.findings if finding.severity == "warning"}


def unexpected_faults(verification, model_type):
    """Returns a zoo model's faults, but for the one that the families in `UNSERVED` must have."""
    faults = [finding for finding in verification.findings if finding.severity == "fault"]
    if model_type in UNSERVED:
        return [fault for fault in faults if fault.code != "unsupported"]
    return faults
