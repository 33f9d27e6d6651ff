"""The methods of an operator's `torch.autograd.Function`. Compiled, they cost less than hand-written ones."""

cimport cython


@cython.final
cdef class Methods:
    """`kept_leaves` and `kept_outputs` are those that the gradient reads. The others reach it as None."""

    cdef object run, table, gradients, by_leaf, function, zeros
    cdef Py_ssize_t single
    cdef list blank
    cdef tuple numbers, others, saved, kept_leaves, kept_outputs

    def __cinit__(self, variant, run, zeros, blank, kept_leaves, kept_outputs):
        """`zeros(shape, dtype=, device=)` makes an unused output's gradient, and `blank` has the constant leaves."""
        self.run, self.table, self.gradients, self.zeros = run, variant.table, variant.gradients, zeros
        self.by_leaf, self.single = variant.by_leaf, variant.single_output
        self.function = variant.definition.given_backward if variant.is_in_order and self.single >= 0 else None
        self.blank, self.numbers, self.saved = blank, variant.numbers, variant.results.saved
        self.others = tuple([at for at in range(len(blank)) if at not in variant.arrays])
        self.kept_leaves, self.kept_outputs = tuple(kept_leaves), tuple(kept_outputs)

    def forward(self, context, compute, *leaves):
        """`compute` gives the outputs. With None, they come straight from the plan."""
        outputs = self.table.run(leaves) if compute is None else compute(leaves)
        if outputs is NotImplemented:
            outputs = self.run(leaves)
        context.to_save = self.note(context, leaves, outputs)  # all that `save_for_backward` does here
        return tuple(outputs)

    def save(self, context, leaves, outputs):
        """For torch.func, whose contexts do more."""
        context.save_for_backward(*self.note(context, leaves, outputs))

    cdef tuple note(self, context, leaves, outputs):
        """Keeps all that the gradient needs but the tensors, which it returns."""
        cdef list tensors = [leaves[at] for at in self.kept_leaves]
        for at in self.kept_outputs:
            tensors.append(outputs[at])
        if self.numbers:
            context.numbers = [leaves[at] for at in self.numbers]
        if len(outputs) > 1:
            context.set_materialize_grads(False)  # so that a saved output's shows whether it was used
            context.forms = [
                None if at in self.saved else (each.shape, each.dtype, each.device) for at, each in enumerate(outputs)
            ]
        return tuple(tensors)

    def backward(self, context, *given):
        return self.differentiate(context, given)

    cdef tuple differentiate(self, context, tuple given):
        cdef list leaves = self.blank[:], outputs = [None] * len(given), grads = list(given)
        cdef tuple tensors = context.saved_tensors
        cdef Py_ssize_t index, count = len(self.kept_leaves)
        for index in range(count):
            leaves[self.kept_leaves[index]] = tensors[index]
        for index in range(len(self.kept_outputs)):
            outputs[self.kept_outputs[index]] = tensors[count + index]
        for index in range(len(self.numbers)):
            leaves[self.numbers[index]] = context.numbers[index]
        for index in range(len(grads)):
            if grads[index] is None and index not in self.saved:
                shape, dtype, device = context.forms[index]
                grads[index] = self.zeros(shape, dtype=dtype, device=device)
        cdef list gradients = self.call_plainly(grads, outputs, leaves) or self.gradients(grads, outputs, leaves)
        for at in self.others:
            gradients[at] = None
        return (None, *gradients)

    cdef list call_plainly(self, list grads, list outputs, list leaves):
        """`Arrangement.gradients` for flat inputs and one output. None leaves any other case to that."""
        if self.function is None:
            return None
        cdef list arguments = [grads[self.single], outputs[self.single]]
        for at in self.saved:
            if grads[at] is not None:
                return None
            arguments.append(outputs[at])
        given = self.function(*arguments, *leaves)
        if type(given) is tuple and len(<tuple>given) == len(leaves):
            return list(given)
        return [given] if len(leaves) == 1 and not isinstance(given, (tuple, list)) else self.by_leaf(given)


def apply_node(context, *given):
    """What the engine calls on a node, in place of PyTorch's two Python functions that look for `backward`."""
    return (<Methods?>context.methods).differentiate(context, given)
