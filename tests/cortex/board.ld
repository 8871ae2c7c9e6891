/* A small microcontroller. The stack comes first, so that running out of it is a fault. */
MEMORY {
  FLASH (rx) : ORIGIN = 0, LENGTH = 64K
  RAM (rw) : ORIGIN = 0x20000000, LENGTH = 64K
}
SECTIONS {
  .text : { LONG(ORIGIN(RAM) + SIZEOF(.stack)) KEEP(*(.vectors)) *(.text*) } > FLASH
  .rodata : { *(.rodata*) } > FLASH
  .stack (NOLOAD) : { . += 2K; } > RAM
  .bss : { *(.bss*) } > RAM
  .data : { *(.data*) } > RAM
}
ASSERT(SIZEOF(.data) == 0, "the model has writable globals")
ASSERT(SIZEOF(.text) < 16000, "the code takes 16 KB or more")
