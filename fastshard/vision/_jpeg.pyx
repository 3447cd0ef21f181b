"""Rows for the resampler straight out of a JPEG, decoding only the rectangle that is asked for.

The decoder in `jpeg/` takes the usual files. libjpeg reads every header, and decodes all other files. It also takes
over, in the middle of a rectangle if need be, wherever that decoder meets something odd.

There, anything irregular, a mere warning included, counts as damage. The caller then leaves the file to Pillow, so that
what is tolerated and what is raised stay Pillow's decisions. libjpeg reports by longjmp, so each function that calls it
sets the target first and holds no Python object.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.setjmp cimport jmp_buf, longjmp, setjmp
from libc.stdlib cimport free, malloc
from libc.string cimport memchr, memcmp, memcpy

from fastshard.vision cimport _libjpeg as libjpeg
from fastshard.vision._sources cimport Source
from fastshard.vision.jpeg._scan cimport RowReader, Scan

from fastshard.vision.jpeg import seeking

cdef enum:
    # Chroma upsampling looks this far sideways, and treats the edge of the rectangle as the edge of the image.
    CHROMA_REACH = 2
    # libjpeg switches to another upsampler for rectangles of very few chroma samples.
    LEAST_SPAN = 16
    # A progressive file that leaves these first coefficients unfinished is smoothed, differently by each version.
    SMOOTHED_COEFFICIENTS = 10
    # libjpeg stores past the caches when a row is aligned, and reading that back costs as much as the whole resize.
    MISALIGNING_PIXELS = 1
    # At an eighth of its size, a block is one pixel.
    MOST_HALVINGS = 3


cdef void escape(libjpeg.jpeg_common_struct* decoder) noexcept nogil:
    longjmp((<jmp_buf*>decoder.client_data)[0], 1)


cdef void escape_on_warning(libjpeg.jpeg_common_struct* decoder, int level) noexcept nogil:
    if level < 0:
        escape(decoder)


@cython.final
cdef class JpegSource(Source):
    cdef Py_buffer data
    cdef libjpeg.jpeg_decompress_struct decoder
    cdef libjpeg.jpeg_error_mgr errors
    cdef jmp_buf on_damage
    cdef Scan usual_scan
    cdef RowReader region
    cdef bint libjpeg_reads
    # The next row and the columns of the rectangle, and the columns that libjpeg makes of those.
    cdef Py_ssize_t top, left, right
    cdef libjpeg.JDIMENSION decoded_left, decoded_width
    cdef char* spare_row

    def __dealloc__(self):
        free(self.spare_row)
        libjpeg.jpeg_destroy_decompress(&self.decoder)
        PyBuffer_Release(&self.data)

    @property
    def used_libjpeg(self):
        """Whether libjpeg has decoded any of the rows."""
        return self.libjpeg_reads

    def scan(self):
        """Before any row is selected: the scan, if the file is a usual one, and None if not."""
        cdef Scan scan = Scan.__new__(Scan)
        if self.usual_scan is None and scan.load(&self.decoder):
            self.usual_scan = scan
        return self.usual_scan

    cdef bint read_header(self) noexcept nogil:
        cdef libjpeg.jpeg_decompress_struct* decoder = &self.decoder
        decoder.err = libjpeg.jpeg_std_error(&self.errors)
        decoder.client_data = &self.on_damage
        self.errors.error_exit = escape
        self.errors.emit_message = escape_on_warning
        if setjmp(self.on_damage):
            return False
        libjpeg.jpeg_create_decompress(decoder)
        libjpeg.jpeg_mem_src(decoder, <const unsigned char*>self.data.buf, self.data.len)
        if libjpeg.jpeg_read_header(decoder, True) != libjpeg.JPEG_HEADER_OK:
            return False
        decoder.out_color_space = libjpeg.JCS_EXT_RGBX
        self.height, self.width = decoder.image_height, decoder.image_width
        return decoder.num_components in (1, 3) and decoder.data_precision == 8 and not decoder.arith_code

    cdef int halve(self, int most) noexcept:
        # Our decoder gives all of the pixels sooner than libjpeg gives a quarter.
        if most and self.scan() is not None:
            return 0
        # Before version 3, libjpeg-turbo leaves chroma unwritten when it both scales and crops such rare subsamplings.
        if self.decoder.max_h_samp_factor > 2 or self.decoder.max_v_samp_factor > 2:
            return 0
        cdef int halvings = min(most, <int>MOST_HALVINGS)
        self.decoder.scale_denom = 1 << halvings
        return halvings

    cdef bint select(self, Py_ssize_t top, Py_ssize_t bottom, Py_ssize_t left, Py_ssize_t right) except -1:
        self.top, self.left, self.right = top, left, right
        if self.decoder.scale_denom == 1 and top < bottom and left < right and (scan := self.scan()) is not None:
            self.region = seeking.open_region(self.data.obj, scan, top, bottom, left, right)
        if self.region is not None:
            self.margin, self.span = 0, right - left
            return True
        cdef bint intact
        with nogil:
            intact = self.start_libjpeg()
        self.margin, self.span = MISALIGNING_PIXELS + left - self.decoded_left, MISALIGNING_PIXELS + self.decoded_width
        return intact

    cdef bint start_libjpeg(self) noexcept nogil:
        """Goes to the next row, and widens the columns to the left as far as the block that they start in."""
        cdef Py_ssize_t width = (self.width + self.decoder.scale_denom - 1) // self.decoder.scale_denom
        cdef Py_ssize_t stop = min(max(self.right + CHROMA_REACH, <Py_ssize_t>LEAST_SPAN), width)
        self.decoded_left = max(min(self.left - CHROMA_REACH, stop - LEAST_SPAN), 0)
        self.decoded_width = stop - self.decoded_left
        self.libjpeg_reads = True
        if setjmp(self.on_damage):
            return False
        if not libjpeg.jpeg_start_decompress(&self.decoder) or self.would_be_smoothed():
            return False
        libjpeg.jpeg_crop_scanline(&self.decoder, &self.decoded_left, &self.decoded_width)
        return self.top == 0 or libjpeg.jpeg_skip_scanlines(&self.decoder, self.top) == self.top

    cdef bint would_be_smoothed(self) noexcept nogil:
        cdef int component, k
        if self.decoder.progressive_mode:
            for component in range(self.decoder.num_components):
                for k in range(SMOOTHED_COEFFICIENTS):
                    if self.decoder.coef_bits[component][k] != 0:
                        return True
        return False

    cdef bint read(self, char* rows, Py_ssize_t count, Py_ssize_t row_bytes, Py_ssize_t plane_bytes) noexcept nogil:
        if self.region is None:
            return self.read_libjpeg(rows, count, row_bytes)
        cdef Py_ssize_t done = self.region.read(rows, count, row_bytes), y
        self.top += done
        if done < count and not self.libjpeg_reads and self.start_libjpeg():
            self.spare_row = <char*>malloc(4 * (MISALIGNING_PIXELS + self.decoded_width))
        # The caller's rows have no room for libjpeg's margin.
        for y in range(done, count):
            if self.spare_row == NULL or not self.read_libjpeg(self.spare_row, 1, 0):
                return False
            memcpy(rows + y * row_bytes, self.spare_row + 4 * (MISALIGNING_PIXELS + self.left - self.decoded_left),
                   4 * self.span)
        return True

    cdef bint read_libjpeg(self, char* rows, Py_ssize_t count, Py_ssize_t row_bytes) noexcept nogil:
        cdef unsigned char* pair[2]
        cdef Py_ssize_t done = 0, delivered
        if setjmp(self.on_damage):
            return False
        while done < count:
            # libjpeg delivers a group of rows at a time, which is two for the usual chroma subsampling.
            pair[0] = <unsigned char*>rows + done * row_bytes + 4 * MISALIGNING_PIXELS
            pair[1] = pair[0] + row_bytes
            delivered = libjpeg.jpeg_read_scanlines(&self.decoder, pair, min(count - done, 2))
            if delivered == 0:
                return False
            done += delivered
        return True

    cdef bint finish(self) noexcept nogil:
        """Checks, without decoding them, that the rows below the rectangle run on to the end-of-image marker."""
        cdef const unsigned char* position = self.decoder.src.next_input_byte
        cdef const unsigned char* end = position + self.decoder.src.bytes_in_buffer
        cdef int marker = self.decoder.unread_marker
        if not self.libjpeg_reads or libjpeg.jpeg_input_complete(&self.decoder):
            return True
        while marker == 0 or marker == 0xFF or libjpeg.JPEG_RST0 <= marker < libjpeg.JPEG_RST0 + 8:
            position = <const unsigned char*>memchr(position, 0xFF, end - position)
            if position == NULL or position + 1 == end:
                return False
            position += 1
            marker = position[0]
        return marker == libjpeg.JPEG_EOI


def open_jpeg(data, max_pixels):
    """Reads the header of a grey or colour JPEG of at most `max_pixels`. Returns None for anything else."""
    cdef JpegSource source = JpegSource.__new__(JpegSource)
    PyObject_GetBuffer(data, &source.data, PyBUF_SIMPLE)
    if source.data.len < 3 or memcmp(source.data.buf, b"\xff\xd8\xff", 3) or not source.read_header():
        return None
    return source if max_pixels is None or source.height * source.width <= max_pixels else None
