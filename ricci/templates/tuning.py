"""The constants that change the templates' speed. `bench/templates.py` shows their effect."""

# Elementwise kernels have a block for each tile, which balances the SMs better than a resident grid does.
THREADS = 256
BYTES_IN_FLIGHT = 32  # what a thread loads before it uses any of it
LOAD = "ld.global"
STORE = "st.global"
LIST_TILES = 4  # for each block of a launch over lists, which must first find its array

STRIDED_UNROLL = 4

# Reductions keep their grid resident, so that few partial results are left to combine.
REDUCTION_THREADS = 512  # 128 or more
REDUCTION_RESIDENT_BLOCKS = 2
REDUCTION_WAVES = 1
REDUCTION_UNROLL = 4
REDUCTION_LOAD = "ld.global.nc"

TMA_COPY_BOX_BYTES = 8192
TMA_COPY_ROW_BYTES = 1024
TMA_COPY_STAGES = 2  # boxes that a block has in flight
TMA_L2_PROMOTION = 256

# By element size, the rows and columns of squares that a block transposes. A square's side is 128 bytes.
TRANSPOSE_SQUARES = {1: (1, 2), 2: (2, 2), 4: (2, 2), 8: (4, 2)}
TRANSPOSE_BAND = 1024  # blocks go down this many tiles before moving right, so that writes are near each other too
