//! The command line of a guest's kernel. `boot` starts the kernel with it, and `artifacts` includes it in a
//! template's fingerprint.

use sandboxd_model::MicrovmConfig;

const KERNEL_ARGUMENTS: [&str; 4] = [
    // Print only errors to the console, where they explain why a Run was lost.
    "console=ttyS0 quiet",
    // Make any kernel fault end the VMM at once.
    "oops=panic panic=-1 reboot=k",
    // Spend no time on devices that do not exist.
    "i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce",
    // Skip the self-tests, which would delay the boot, and the watchdog, which would wake an idle guest.
    "cryptomgr.notests nowatchdog",
];

pub fn kernel_arguments(config: &MicrovmConfig) -> String {
    format!("{} {}", KERNEL_ARGUMENTS.join(" "), config.kernel_args)
}
