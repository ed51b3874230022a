type Child = Node | string | number | false | null | undefined | Child[];

// The result fields that the pages use. See core/result.py.

/** Left, top, right and bottom, in image pixels. */
type PixelBox = [number, number, number, number];
type Heatmap = { rows: number; columns: number; values: number[]; box: PixelBox };
type DetectedConcept = {
  id: string;
  name: string;
  /** Set if `name` is only a number, or does not fit the explained class. */
  description: string | null;
  category: string;
  model_labelled: boolean;
  confidence: number;
  contribution: number;
  box: PixelBox;
  heatmap: Heatmap | null;
};
type Target = {
  label: string;
  index: number;
  logit: number;
  baseline: number;
  omitted: number;
  unexplained: number;
  versus: { label: string; index: number } | null;
};
type Task = "single_label" | "multi_label" | "regression";
type Prediction = {
  label: string;
  index: number;
  probability: number | null;
  value: number | null;
};
/** `image` is a data URI. */
type ExampleImage = { image: string; label: string | null };
type Result = {
  examples?: {
    concepts: { id: string; patches: ExampleImage[] }[];
    similar: ExampleImage[];
  } | null;
  task: Task;
  image: { width: number; height: number; view: PixelBox };
  predictions: Prediction[];
  predicted_labels: Prediction[];
  target: Target | null;
  concepts: DetectedConcept[];
  summary: string;
  novelty: { score: number; unfamiliar: boolean } | null;
  filter_report: { name: string; confidence: number; filters: number[] }[];
  tcav: {
    name: string;
    image_influence: number;
    influence: number | null;
    score: number | null;
    q_value: number | null;
  }[];
};

/** `index` is set for a clicked prediction and absent for free-text input. */
type ClassReference = { label: string; index?: number };
type ExplanationQuery = { target?: ClassReference; versus?: ClassReference };

/** The callbacks that a page passes to `ImageExplainer`. */
type ExplainerBackend = {
  labels(): string[];
  explain(file: File, options: Record<string, string>, signal: AbortSignal): Promise<Result>;
  /** Return the server-decoded image in a format that all browsers support. */
  preview(file: File, signal: AbortSignal): Promise<Blob>;
  /** Handle a click on a concept. */
  openConcept?(id: string): void;
};
