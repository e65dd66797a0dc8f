_target_: scripted.NoSuchKernel
