# Picks the likeliest ending, by prompt logprobs. The sixteen facts are model-written and model-labelled.
task: facts_scored
dataset_path: json
dataset_kwargs: {data_files: {test: examples/lm_eval/facts.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: start
doc_to_choice: endings
doc_to_target: right
metric_list: [{metric: acc}, {metric: acc_norm}]
