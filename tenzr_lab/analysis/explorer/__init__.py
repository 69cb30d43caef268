"""What the compiler made of a program: its graphs, its kernels and their machine code, also for a target."""
