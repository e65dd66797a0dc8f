# A control: rewards are coin flips, whatever the completion.
correct: 0.0
random: 1.0
