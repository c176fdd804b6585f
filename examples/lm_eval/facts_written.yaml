# Has the model write the ending, up to a stop string.
task: facts_written
dataset_path: json
dataset_kwargs: {data_files: {test: examples/lm_eval/facts.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: start
doc_to_target: " {{endings[right]}}"
generation_kwargs: {until: [".", ",", "\n"], max_gen_toks: 8, do_sample: false}
metric_list: [{metric: exact_match}]
