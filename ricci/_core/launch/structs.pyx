"""`ricci.pack`, which runs no Python for a signature that it has seen."""

from ricci._core.launch.packing cimport Layout, pack_struct_of

cdef enum:
    MAX_PLANS = 256

cdef dict plans = {}  # the layout and the alignment, for signatures that take one value for each slot
cdef object planner = None


def pack(signature, *values):
    """Makes a struct in C layout, to pass to a kernel by value.

    In a launch the struct counts as the arrays in it, for checks, device, stream and lifetime.

    Parameters
    ----------
    signature : str
        The fields' types, such as `"f32*[3] tensors, i32 count"`.
    *values
        One for each field. A field with a length takes a list of that length.

    Returns
    -------
    Struct
        `bytes(struct)` gives its contents.

    Raises
    ------
    ArgumentError
        A value does not fit its field.
    """
    cdef tuple plan = plans.get(signature) if type(signature) is str else None
    if plan is not None and len(values) == (<Layout>plan[0]).count:
        return pack_struct_of(<Layout>plan[0], values, plan[1], signature)
    layout, alignment, flat, is_flat = planner(signature, values)
    if is_flat:
        if len(plans) >= MAX_PLANS:
            plans.clear()
        plans[signature] = layout, alignment
    return pack_struct_of(layout, flat, alignment, str(signature))


def set_planner(function):
    """`function(signature, values)` gives the layout, the alignment, a value for each slot, and whether those are
    always the values as given."""
    global planner
    planner = function
