/* QEMU's mps2-an386. Its second RAM plays the part of an external flash chip. */
MEMORY {
    flash (rx) : ORIGIN = 0x00000000, LENGTH = 256K
    ram (rw) : ORIGIN = 0x20000000, LENGTH = 64K
    external_flash (r) : ORIGIN = 0x21000000, LENGTH = 16M
}
ENTRY(reset)
SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text .text.*) *(.rodata .rodata.*) . = ALIGN(4); } > flash
    .external_flash : { *(.external_flash) } > external_flash
    .data : { data_start = .; *(.data .data.*) data_end = .; } > ram AT > flash
    .bss (NOLOAD) : { bss_start = .; *(.bss .bss.* COMMON) bss_end = .; } > ram
    /DISCARD/ : { *(.ARM.exidx*) }
}
data_image = LOADADDR(.data);
stack_top = ORIGIN(ram) + LENGTH(ram);
