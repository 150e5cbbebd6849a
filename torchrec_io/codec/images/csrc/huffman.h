#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h> /* jpeglib.h needs it. */

#include <jpeglib.h>

typedef struct Huffman Huffman;

/* Call it after jpeg_start_decompress, and `free` the result. Returns NULL for a JPEG that is
 * progressive, arithmetic or has restart markers: libjpeg decodes those. */
Huffman *huffman_start(j_decompress_ptr info);

/* Decodes the next MCU into zeroed blocks, or with NULL passes over it. After false, which means
 * that the data is damaged or has ended, it must not be called again. */
bool huffman_decode(Huffman *h, JBLOCKROW *blocks);
