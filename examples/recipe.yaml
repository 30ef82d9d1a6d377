# A recipe of one's own: bash train.sh recipe=examples/recipe.yaml
defaults: [demo, _self_]

save_path: checkpoints/word-recall
reward: examples/word_recall.py:word_recall
reward_args: {weight: 0.3}
loss: {objective: clip_higher}
