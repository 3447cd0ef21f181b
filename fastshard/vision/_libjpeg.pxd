# The part of libjpeg-turbo's interface that the kernel uses.

cdef extern from *:
    """
    #include <stdio.h>
    #if !__has_include(<jpeglib.h>)
    #error "fastshard needs libjpeg-turbo's headers: apt install libjpeg-dev, or dnf install libjpeg-turbo-devel"
    #endif
    #include <jpeglib.h>
    #ifndef JCS_EXTENSIONS
    #error "this jpeglib.h is not libjpeg-turbo's: install libjpeg-turbo 2.1 or later, with its headers"
    #endif
    """
    enum:
        JPEG_HEADER_OK
        JPEG_RST0
        JPEG_EOI
    ctypedef enum J_COLOR_SPACE:
        JCS_YCbCr
        JCS_EXT_RGBX
    ctypedef unsigned int JDIMENSION

    struct jpeg_common_struct:
        void* client_data

    struct jpeg_error_mgr:
        void (*error_exit)(jpeg_common_struct*) noexcept nogil
        void (*emit_message)(jpeg_common_struct*, int) noexcept nogil

    struct jpeg_source_mgr:
        const unsigned char* next_input_byte
        size_t bytes_in_buffer

    ctypedef struct JQUANT_TBL:
        unsigned short quantval[64]

    ctypedef struct JHUFF_TBL:
        unsigned char bits[17]
        unsigned char huffval[256]

    ctypedef struct jpeg_component_info:
        int h_samp_factor
        int v_samp_factor
        int quant_tbl_no
        int dc_tbl_no
        int ac_tbl_no

    struct jpeg_decompress_struct:
        jpeg_error_mgr* err
        void* client_data
        jpeg_source_mgr* src
        JDIMENSION image_width
        JDIMENSION image_height
        int num_components
        int data_precision
        int max_h_samp_factor
        int max_v_samp_factor
        J_COLOR_SPACE out_color_space
        unsigned int scale_denom
        bint progressive_mode
        bint arith_code
        int (*coef_bits)[64]
        int unread_marker
        J_COLOR_SPACE jpeg_color_space
        JQUANT_TBL* quant_tbl_ptrs[4]
        JHUFF_TBL* dc_huff_tbl_ptrs[4]
        JHUFF_TBL* ac_huff_tbl_ptrs[4]
        jpeg_component_info* comp_info
        unsigned int restart_interval
        int comps_in_scan
        jpeg_component_info* cur_comp_info[4]
        int Ss, Se, Ah, Al

    jpeg_error_mgr* jpeg_std_error(jpeg_error_mgr*) noexcept nogil
    void jpeg_create_decompress(jpeg_decompress_struct*) noexcept nogil
    void jpeg_destroy_decompress(jpeg_decompress_struct*) noexcept nogil
    void jpeg_mem_src(jpeg_decompress_struct*, const unsigned char*, unsigned long) noexcept nogil
    int jpeg_read_header(jpeg_decompress_struct*, bint) noexcept nogil
    bint jpeg_start_decompress(jpeg_decompress_struct*) noexcept nogil
    void jpeg_crop_scanline(jpeg_decompress_struct*, JDIMENSION*, JDIMENSION*) noexcept nogil
    JDIMENSION jpeg_skip_scanlines(jpeg_decompress_struct*, JDIMENSION) noexcept nogil
    JDIMENSION jpeg_read_scanlines(jpeg_decompress_struct*, unsigned char**, JDIMENSION) noexcept nogil
    bint jpeg_input_complete(jpeg_decompress_struct*) noexcept nogil
