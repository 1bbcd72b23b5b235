"""Rewrites an update that Dynamo cannot make one graph of, such as one that reads a norm inside its loop.

Its Python runs as written at every step, but its ops wait. They run when the code needs a result, as one compiled
function: a *stretch*. So numbers, branches, loops and handlers are Python's own.
"""
