// Runs a shipped folder in transformers.js, on one padded batch: node run.js FOLDER TASK INPUTS_AS_JSON
import { AutoModelForSequenceClassification, AutoTokenizer, env, pipeline } from "@huggingface/transformers";

const [folder, task, json] = process.argv.slice(2);
const inputs = JSON.parse(json);
const options = { dtype: "fp32" }; // It chooses the file onnx/model.onnx.
env.allowRemoteModels = false;

async function run() {
  if (task === "text-ranking") {
    const tokenizer = await AutoTokenizer.from_pretrained(folder);
    const model = await AutoModelForSequenceClassification.from_pretrained(folder, options);
    const pairs = { text_pair: inputs.map((pair) => pair[1]), padding: true, truncation: true };
    return (await model(tokenizer(inputs.map((pair) => pair[0]), pairs))).logits.tolist();
  }
  const pipe = await pipeline(task, folder, options);
  if (task === "text-generation") {
    const ids = await pipe.model.generate({ ...pipe.tokenizer(inputs), max_new_tokens: 8, do_sample: false });
    return ids.tolist()[0].map(Number);
  }
  if (task === "feature-extraction") return (await pipe(inputs, { pooling: "mean", normalize: true })).tolist();
  return pipe(inputs, { ignore_labels: [] });
}

console.log(JSON.stringify(await run()));
