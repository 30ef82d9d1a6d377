# For retriever_serving.py. download_corpus.sh sets the two paths. docs/retriever.md has the other keys.
retrieval_method: intfloat/e5-base-v2
faiss_gpu: true  # On every visible card. With none, or too little room on them, it says so and uses the CPU.
corpus_path: ../../corpus-large/wiki-18.jsonl
index_path: ../../corpus-large/e5_Flat.index
