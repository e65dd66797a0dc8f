_target_: scripted.ScriptedSampler
pause: 0.0
fault: null
mended: null
holds: []
