/* The vector table, and the measured call of the model. Armv6-M instructions serve every core. */
    .syntax unified
    .thumb

/* The fields of harness_call_state. */
#define START 0
#define STOP 4
#define SP 8
#define REGISTERS 12
#define FP_REGISTERS 44

#define TICKS (HARNESS_FPGA_IO + 0x18)
#if defined(__ARM_FP) || defined(__ARM_FEATURE_MVE)
#define HAS_FP_REGISTERS
#endif

    .macro function name
    .global \name
    .type \name, %function
    .thumb_func
\name:
    .endm

    /* Sets CONTROL.SPSEL: 1 is the process stack. Uses r2 and r3. */
    .macro select_stack process
    mrs r2, control
    movs r3, #2
    .if \process
    orrs r2, r3
    .else
    bics r2, r3
    .endif
    msr control, r2
    isb
    .endm

    .section .vectors, "a", %progbits
    .word harness_stack_top, harness_reset
    .rept 13
    .word harness_fault
    .endr
    .word harness_tick

    .text
function harness_fault
    mrs r0, psp
    mov r1, lr
    lsls r1, r1, #30                /* bit 2 of lr: the frame is on the process stack */
    bcs 1f
    mov r0, sp
1:  bl harness_report_fault

/* Overwrites 128 bytes below the interrupt's frame, as a handler on the same stack would. */
function harness_tick
    mov r1, lr
    lsls r1, r1, #30
    bcc 2f                          /* The harness was interrupted, not the model. */
    mrs r0, psp
    movs r1, #32
1:  subs r0, #4
    str r0, [r0]
    subs r1, #1
    bne 1b
2:  bx lr

function harness_empty_function
    bx lr

/* int harness_call(void *arena, harness_function run) */
function harness_call
    push {r4-r7, lr}
    mov r4, r8
    mov r5, r9
    mov r6, r10
    mov r7, r11
    push {r3-r7}
#ifdef HAS_FP_REGISTERS
    vpush {d8-d15}
    ldr r2, =harness_call_state + FP_REGISTERS
    vldm r2, {d8-d15}
#endif
    ldr r2, =harness_call_state + REGISTERS + 16
    ldm r2!, {r4-r7}
    mov r8, r4
    mov r9, r5
    mov r10, r6
    mov r11, r7
    subs r2, #32
    ldm r2!, {r4-r7}
    ldr r2, =harness_model_stack_top
    msr psp, r2
    select_stack 1

    ldr r2, =TICKS
    ldr r3, [r2]
    ldr r2, =harness_call_state
    str r3, [r2, #START]
    blx r1
    ldr r2, =TICKS
    ldr r3, [r2]

    ldr r1, =harness_call_state
    str r3, [r1, #STOP]
    mov r3, sp
    str r3, [r1, #SP]
    select_stack 0
    adds r1, #REGISTERS
    stm r1!, {r4-r7}
    mov r4, r8
    mov r5, r9
    mov r6, r10
    mov r7, r11
    stm r1!, {r4-r7}
#ifdef HAS_FP_REGISTERS
    vstm r1, {d8-d15}
    vpop {d8-d15}
#endif
    pop {r3-r7}
    mov r8, r4
    mov r9, r5
    mov r10, r6
    mov r11, r7
    pop {r4-r7, pc}
    .ltorg
