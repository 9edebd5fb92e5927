"""Describes functions, classes and commands as JSON values, and compares two such descriptions."""

import dataclasses
import inspect

import click


def describe_function(function):
    """Describe each parameter. Only those that can be passed by position have one."""
    parameters = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        description = {"kind": parameter.kind.name}
        if parameter.kind is not parameter.KEYWORD_ONLY:
            description["position"] = position
        if parameter.default is not parameter.empty:
            description["default"] = repr(parameter.default)
        elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            description["required"] = True
        parameters[parameter.name] = description
    return parameters


def describe_class(kind):
    """Describe the public methods, and list the fields and properties, which a caller reads in the same way."""
    members = {}
    for name, member in inspect.getmembers(kind):
        if inspect.isfunction(member) and (name == "__call__" or not name.startswith("_")):
            members[f"{name}()"] = describe_function(member)
        elif not name.startswith("_") and not hasattr(Exception, name):
            members[name] = {}
    if dataclasses.is_dataclass(kind):
        members |= {field.name: {} for field in dataclasses.fields(kind) if not field.name.startswith("_")}
    return members


def describe_command(command):
    """Describe each flag under every name that it has, and each argument under its position."""
    parameters = {}
    arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
    for parameter in command.params:
        description = {"required": True} if parameter.required else {}
        if parameter in arguments:
            parameters[f"argument {arguments.index(parameter)}"] = description
            continue
        description |= {"takes_value": not parameter.is_flag, "repeats": parameter.multiple}
        for flag in (*parameter.opts, *parameter.secondary_opts):
            parameters[flag] = description
    return parameters


def breaks(old, new, path=""):
    """List what `old` offered and `new` does not. An addition is no break, unless a caller must now supply it."""
    if isinstance(old, list):
        return [f"{path}/{item} is gone" for item in old if item not in new]
    if not isinstance(old, dict):
        return [] if old == new else [f"{path} was {old}, and is {new}"]
    found = []
    for key, value in old.items():
        if key in new:
            found += breaks(value, new[key], f"{path}/{key}")
        elif key != "required":
            found.append(f"{path}/{key} is gone")
    for key, value in new.items():
        is_required = isinstance(value, dict) and value.get("required") is True
        if is_required and not old.get(key, {}).get("required"):
            found.append(f"{path}/{key} is now required")
    return found
