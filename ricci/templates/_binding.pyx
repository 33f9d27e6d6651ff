"""Checks the call of an elementwise template or a reduction, and turns it into launches."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t
from libc.stdlib cimport qsort
from libc.string cimport memcmp

from ricci._core.device.device cimport Device, current, gpu
from ricci._core.launch.packing cimport Struct, new_struct
from ricci._core.memory.array cimport ArrayBase
from ricci._core.memory.dlpack cimport DL_CUDA, DLTensor, item_bytes
from ricci._core.memory.tensors cimport PlainTensor, read_plain_tensor
from ricci._core.memory.views cimport (
    FORM_EXCHANGE,
    FORM_OTHER,
    FORM_STRIDED,
    OWN,
    Reader,
    Readers,
    Strided,
    View,
    all_readers,
    find_reader,
    known_reader,
    read_array,
)

from ricci._core.launch.batch import Launches
from ricci._core.memory.views import strided
from ricci.templates import refusals


cdef extern from "Python.h":
    PyObject** PySequence_Fast_ITEMS(object sequence)


cdef enum:
    MAX_BLOCKS_PER_ITEM = 1 << 20  # so that a table's total fits a grid; each block then strides on

cdef Readers* readers = all_readers()
ROLES = {"scalar": SCALAR, "array": ARRAY, "single": SINGLE}


cdef struct Row:  # the arrays of a call, or one item of each of its lists
    uint64_t[MAX_ARGUMENTS] addresses
    uint64_t size
    PyObject* device  # NULL if all are in host memory
    bint is_plain  # all are on one device, and nothing is known that a launch would refuse


cdef class Binder:
    """The compiled half of such a template. A subclass gives `kernel`, and `_list_kernel` if it takes lists."""

    def _describe(self, columns, tile, threads, blocks_per_sm=0, most_blocks=0):
        """`columns` has the label, role, dtype code and whether it is written, for each argument."""
        self.labels = tuple([column[0] for column in columns])
        for index, (label, role, code, writes) in enumerate(columns):
            self.columns[index] = Column(ROLES[role], code, writes, <PyObject*>self.labels[index])
        self.count, self.tile, self.threads = len(columns), tile, threads
        self.blocks_per_sm, self.most_blocks = blocks_per_sm, most_blocks

    def _blocks(self, n):
        """The grid for `n` elements on the current device."""
        cdef Row row
        row.size, row.device = min(n, 2**62), NULL
        return blocks_for(self, &row)

    def __call__(self, *args, **options):
        self.bound(args, options, True)

    def bind(self, *args, **options):
        return self.bound(args, options, False)

    cdef object bound(self, tuple args, dict options, bint launches):
        """Launches the call, or else returns it for `Batch.add`."""
        if options or len(args) != self.count:
            self._check_call(args, options)
        return self.bind_arrays(args, launches)

    cdef object bind_arrays(self, tuple args, bint launches):
        cdef Extent[MAX_ARGUMENTS] extents
        cdef Row row
        cdef list values = list(args)
        cdef bint needs_batch = False
        cdef int index
        for index in range(self.count if not self.blocks_per_sm else 0):
            if self.columns[index].role == ARRAY and isinstance(args[index], (list, tuple)):
                tables = self.tables(args, values, &needs_batch)
                kernel = self.loaded_for_lists
                calls = [(kernel[blocks, self.threads], table, items, *values) for table, items, blocks in tables]
                return run_all(calls, launches, needs_batch)
        cdef Py_ssize_t count = read_row(self, values, -1, &row, extents)
        count += read_singles(self, values, &row, extents, count)
        if not self.blocks_per_sm:  # a reduction writes its result after all its reads
            refuse_overlaps(self, extents, count)
        if self.loaded is None:
            self.loaded = self.kernel
        values.append(row.size)
        launcher = self.loaded[blocks_for(self, &row), self.threads]
        return launcher(*values) if launches else (launcher, *values)

    cdef list tables(self, tuple args, list values, bint* needs_batch):
        """For each launch: its table, and the items and blocks in that. Leaves in `values` what the launches share."""
        cdef Row row, shared
        cdef Py_ssize_t item, count = 0
        cdef int index
        cdef PyObject** items[MAX_ARGUMENTS]  # of each list, by its column
        cdef PyObject* arrays[MAX_ARGUMENTS]  # of one item, likewise
        cdef list columns = [index for index in range(self.count) if self.columns[index].role == ARRAY]
        cdef list lists = [tuple(args[index]) for index in columns if isinstance(args[index], (list, tuple))]
        if len(lists) != len(columns) or len({len(each) for each in lists}) != 1:
            raise refusals.uneven_lists(self, columns, args)
        cdef Py_ssize_t length = len(lists[0])
        if self.loaded_for_lists is None:
            self.table_columns, self.table_capacity, self.table_tile, self.loaded_for_lists = self._list_kernel()
        cdef Table table = None
        cdef list tables = [], kept = lists[:]
        for index, each in zip(columns, lists):
            items[index] = PySequence_Fast_ITEMS(each)
        cdef Extent* extents = <Extent*>PyMem_Malloc((length * len(columns) + self.count) * sizeof(Extent))
        if extents == NULL:
            raise MemoryError
        shared.device, shared.is_plain = NULL, True
        try:
            for item in range(length):
                for index in range(self.count):
                    arrays[index] = items[index][item] if self.columns[index].role == ARRAY else NULL
                noted = read_plain_row(self, arrays, item, &row, extents + count)
                if not noted:
                    noted = read_listed_row(self, arrays, kept, item, &row, extents + count)
                count += noted
                shared.is_plain &= row.is_plain and shared.device in (NULL, row.device)
                shared.device = row.device
                if row.size:
                    if table is None or table.count == self.table_capacity:
                        table = new_table(self, kept)
                        tables.append(table)
                    add_row(self, table, arrays, &row)
            count += read_singles(self, values, &shared, extents, count)
            if self.separate is None or len(self.separate) != count * sizeof(Extent) or memcmp(
                <char*>self.separate, extents, count * sizeof(Extent)
            ):
                unsorted = (<char*>extents)[:count * sizeof(Extent)]
                refuse_overlaps(self, extents, count)
                self.separate = unsorted  # a training step has the same addresses each time
        finally:
            PyMem_Free(extents)
        values[:] = [values[index] for index in range(self.count) if self.columns[index].role != ARRAY]
        needs_batch[0] = not shared.is_plain
        return [finish_table(table) for table in tables]


cdef object run_all(list calls, bint launches, bint needs_batch):
    """A batch checks every launch before it runs any. Without one, the checks that are left fail at the first."""
    if not launches:
        return calls[0] if len(calls) == 1 else (Launches(calls),)
    if needs_batch and len(calls) > 1:
        return Launches(calls)()
    for call in calls:
        (<tuple>call)[0](*(<tuple>call)[1:])


cdef inline uint64_t blocks_for(Binder self, Row* row) except? 0:
    cdef uint64_t blocks = (row.size + self.tile - 1) // self.tile
    if not self.blocks_per_sm:
        return blocks
    cdef Device device = <Device>row.device if row.device != NULL else current()
    return max(min(blocks, <uint64_t>min(device.sm_count * self.blocks_per_sm, self.most_blocks)), <uint64_t>1)


cdef object read_checked(Binder self, list values, int index, Py_ssize_t item, View* view, Row* row):
    """Reads an array of the column's dtype, with no gaps, and leaves it in `values` as a launch takes it."""
    cdef Reader reader
    cdef Column* column = &self.columns[index]
    value = values[index]
    find_reader(value, &reader)
    if reader.form == FORM_STRIDED:
        value = values[index] = (<Strided>value).array
        find_reader(value, &reader)
    if reader.form < FORM_OTHER:
        read_array(value, &reader, view, None, <str>column.label)
    if reader.form >= FORM_OTHER or view.dtype != column.dtype or not (view.contiguous or is_dense(view)):
        raise refusals.wrong_array(<str>column.label, item, value, column.dtype)
    if not view.contiguous:
        value = values[index] = strided(value)
    if view.origin == OWN:
        view.ndim = len((<ArrayBase>value).shape)
        for axis in range(view.ndim):
            view.shape[axis] = (<ArrayBase>value).shape[axis]
    if view.device == NULL or (view.origin == OWN and (<ArrayBase>value).pinned):
        row.is_plain = False
    else:
        row.is_plain &= row.device in (NULL, view.device) and not (view.readonly and column.writes)
        row.device = view.device
    return value


cdef bint is_dense(View* view) noexcept:
    """Whether some order of its axes is contiguous, as in a transpose or PyTorch's channels_last."""
    cdef int64_t covered = view.itemsize, elements = 1, before = 0
    cdef int axis
    while covered != before and covered < view.high:
        before = covered
        for axis in range(view.ndim):
            if view.shape[axis] > 1 and view.strides[axis] == covered:
                covered *= view.shape[axis]
    for axis in range(view.ndim):
        elements *= view.shape[axis]
    return view.low == 0 and covered == view.high == elements * view.itemsize


cdef bint have_one_layout(View* first, View* second) noexcept:
    cdef int axis
    if first.contiguous or second.contiguous:
        return first.contiguous and second.contiguous
    for axis in range(first.ndim):
        if first.shape[axis] > 1 and first.strides[axis] != second.strides[axis]:
            return False
    return True


cdef Py_ssize_t read_row(Binder self, list values, Py_ssize_t item, Row* row, Extent* extents) except -1:
    """Checks the arrays, which have one shape. Returns how many extents it has noted."""
    cdef View[2] views
    cdef View* view = &views[0]
    cdef int index, first = -1
    cdef Py_ssize_t count = 0
    row.device, row.is_plain = NULL, True
    for index in range(self.count):
        if self.columns[index].role != ARRAY:
            continue
        read_checked(self, values, index, item, view, row)
        if first < 0:
            first, row.size = index, view.high // view.itemsize
        elif view.ndim != views[0].ndim or memcmp(view.shape, views[0].shape, view.ndim * sizeof(int64_t)):
            raise refusals.other_shape(self, item, index, values[index], first, values[first])
        elif not have_one_layout(view, &views[0]):
            raise refusals.other_layout(self, item, index, first)
        row.addresses[index] = view.address
        if not view.empty:
            count = note_extent(self, extents, count, view.address, view.high, index, item)
        view = &views[1]
    return count


cdef inline Py_ssize_t read_plain_row(
    Binder self, PyObject** arrays, Py_ssize_t item, Row* row, Extent* extents
) except -1:
    """`read_row` for contiguous tensors of one GPU. It only accepts, and returns 0 for any other row."""
    cdef PlainTensor[2] tensors
    cdef PlainTensor* tensor = &tensors[0]
    cdef DLTensor* first = &tensor.dlpack
    cdef int index, axis
    cdef Py_ssize_t count = 0
    row.size = 1
    for index in range(self.count):
        if arrays[index] == NULL:
            continue
        reader = known_reader(readers, arrays[index])
        if not (
            reader != NULL and reader.form == FORM_EXCHANGE
            and read_plain_tensor(reader.exchange, arrays[index], tensor) and tensor.is_contiguous
            and tensor.dlpack.dtype == self.columns[index].dtype and tensor.dlpack.ndim == first.ndim
            and tensor.dlpack.device_type == DL_CUDA and tensor.dlpack.device_id == first.device_id
        ):
            return 0
        for axis in range(first.ndim):
            if tensor.dlpack.shape[axis] != first.shape[axis] or not first.shape[axis]:
                return 0
            row.size *= first.shape[axis] if not count else 1
        row.addresses[index] = tensor.address
        nbytes = row.size * item_bytes(tensor.dlpack.dtype)
        count = note_extent(self, extents, count, tensor.address, nbytes, index, item)
        tensor = &tensors[1]
    device = gpu(first.device_id)
    row.device, row.is_plain = <PyObject*>device, True
    return count


cdef Py_ssize_t read_listed_row(
    Binder self, PyObject** arrays, list kept, Py_ssize_t item, Row* row, Extent* extents
) except -1:
    """Leaves in `arrays` what a launch takes, which `kept` keeps alive."""
    cdef int index
    cdef list values = [<object>arrays[index] if arrays[index] != NULL else None for index in range(self.count)]
    count = read_row(self, values, item, row, extents)
    kept.append(values)
    for index in range(self.count):
        arrays[index] = <PyObject*>values[index]
    return count


cdef Py_ssize_t read_singles(Binder self, list values, Row* row, Extent* extents, Py_ssize_t before) except -1:
    """Returns how many extents it has added to the first `before`."""
    cdef View view
    cdef int index
    cdef Py_ssize_t count = before
    for index in range(self.count):
        if self.columns[index].role == SINGLE:
            read_checked(self, values, index, -1, &view, row)
            if view.high != view.itemsize:
                raise refusals.not_single(self, index, values[index])
            count = note_extent(self, extents, count, view.address, view.high, index, -1)
    return count - before


cdef inline Py_ssize_t note_extent(
    Binder self, Extent* extents, Py_ssize_t count, uint64_t address, uint64_t nbytes, int index, int item
) noexcept:
    """An output may be one of its own item's inputs, since one thread both reads and writes an element."""
    cdef Extent extent = Extent(address, address + nbytes, index, item, self.columns[index].writes)
    cdef Extent* other
    for other in extents[:count]:
        if other.start == extent.start and other.end == extent.end and other.item == item:
            if not extent.is_written:
                return count
            if not other.is_written:
                other[0] = extent
                return count
    extents[count] = extent
    return count + 1


cdef int compare_starts(const void* first, const void* second) noexcept nogil:
    return ((<Extent*>first).start > (<Extent*>second).start) - ((<Extent*>first).start < (<Extent*>second).start)


cdef int refuse_overlaps(Binder self, Extent* extents, Py_ssize_t count) except -1:
    cdef Extent* extent
    cdef Extent* furthest = NULL
    cdef Extent* furthest_written = NULL
    cdef Extent* other
    qsort(extents, count, sizeof(Extent), compare_starts)
    for extent in extents[:count]:
        other = furthest if extent.is_written else furthest_written
        if other != NULL and extent.start < other.end:
            if other.is_written and not (extent.is_written and extent.column < other.column):
                extent, other = other, extent
            raise refusals.overlapping(self, extent.column, extent.item, other.column, other.item)
        if furthest == NULL or extent.end > furthest.end:
            furthest = extent
        if extent.is_written and (furthest_written == NULL or extent.end > furthest_written.end):
            furthest_written = extent
    return 0


@cython.final
cdef class Table:
    """One launch's items. `lists.py` has the layout of the bytes."""

    cdef Struct packed
    cdef Py_ssize_t count
    cdef uint32_t blocks


cdef Table new_table(Binder self, list kept):
    """`kept` keeps its arrays alive."""
    cdef Table table = Table.__new__(Table)
    table.packed = new_struct(self.table_columns, (kept,), self.table_columns.nbytes)
    return table


cdef int add_row(Binder self, Table table, PyObject** arrays, Row* row) except -1:
    cdef uint64_t* words = <uint64_t*><char*>table.packed.data
    cdef Py_ssize_t position = table.count
    cdef int index, column = 0
    for index in range(self.count):
        if self.columns[index].role == ARRAY:
            table.packed.add_field(&self.table_columns.slots[column], 8 * position, arrays[index])
            words[position] = row.addresses[index]
            position, column = position + self.table_capacity, column + 1
    words[position] = row.size
    table.blocks += min((row.size + self.table_tile - 1) // self.table_tile, <uint64_t>MAX_BLOCKS_PER_ITEM)
    table.count += 1
    (<uint32_t*>&words[(column + 1) * self.table_capacity])[table.count] = table.blocks
    return 0


cdef tuple finish_table(Table table):
    return table.packed, table.count, table.blocks


cdef class ClipBinder(Binder):
    """Adds up the squares of each table, and then scales each. A subclass also gives `_norm_kernel`."""

    cdef object norm_kernel
    cdef int norm_threads, norm_blocks_per_sm, norm_most_blocks

    cdef object bind_arrays(self, tuple args, bint launches):
        cdef bint needs_batch = False
        cdef Py_ssize_t index
        cdef Row row
        cdef View view
        gradients, max_norm, out = args
        if type(max_norm) not in (float, int) or not 0 <= max_norm < 2**63:
            max_norm = refusals.checked_norm(max_norm)
        values = [gradients if isinstance(gradients, (list, tuple)) else [gradients], max_norm, out]
        tables = self.tables(tuple(values), values, &needs_batch)
        if self.norm_kernel is None:
            self.norm_threads, self.norm_blocks_per_sm, self.norm_most_blocks, self.norm_kernel = self._norm_kernel()
        row.device = NULL
        out = read_checked(self, [None, None, values[1]], 2, -1, &view, &row)
        cdef Device device = <Device>row.device if row.device != NULL else current()
        resident = min(device.sm_count * self.norm_blocks_per_sm, self.norm_most_blocks)
        calls = []
        sums = tables or [finish_table(new_table(self, []))]  # the norm of nothing is 0
        for index, (table, items, blocks) in enumerate(sums):
            launcher = self.norm_kernel[max(min(blocks, resident), 1), self.norm_threads]
            calls.append((launcher, table, items, blocks, out, index == 0, index == len(sums) - 1))
        for table, items, blocks in tables:
            calls.append((self.loaded_for_lists[blocks, self.threads], table, items, *values))
        return run_all(calls, launches, needs_batch)
