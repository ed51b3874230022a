// Response types. ../routes.py lists the routes.

type MeasureKey = "contribution" | "influence" | "score";
/** A concept's measures for one class. */
type ConceptEntry = { id: string; label: number; q_value: number } & Record<MeasureKey, number>;
type Concept = {
  id: string;
  name: string;
  category: string;
  model_labelled: boolean;
  unnamed: boolean;
  samples: number;
  auc: number | null;
  detectable: boolean;
  group: number;
  cell: [number, number];
  patches: number;
  main_entry: ConceptEntry | null;
};
type Class = {
  label: number;
  cell: [number, number];
  photos?: number;
  accuracy?: number;
  wrong?: number;
  cover?: number;
  /** The lowest and the highest predicted value of a regression output. */
  range?: [number, number];
};
type ImageCounts = { total: number; correct: number };
type Model = {
  name: string;
  layer: string;
  command: string;
  task: Task;
  labels: string[];
  images: ImageCounts | null;
  /** Whether the page shows `held_out`, and not `training`, the bundle's own gallery. */
  is_held_out: boolean;
  training: { url: string; images: ImageCounts | null };
  held_out: {
    url: string;
    images: ImageCounts;
    path: string;
    shared: number;
    skipped: { file: string; error: string }[];
  } | null;
  held_out_form: { path: string; images: string } | null;
  has_comparison: boolean;
  repairs: string[];
  /** For each predicted class that has no images, the class that is most often taken for it. */
  predicted_only: Record<number, number>;
  filters: number;
  has_gallery: boolean;
  has_contributions: boolean;
  has_labeller: boolean;
  silhouettes: Record<string, number>;
  classes: Class[];
  concepts: Concept[];
};
type ClassCard = {
  label: number;
  concepts: ConceptEntry[];
  predictions: Record<number, number>;
  /** The class's mean logit. Its first `top_count` concepts are in `concepts`. */
  breakdown: Breakdown | null;
  top_count: number;
};
type GalleryImage = {
  number: number;
  file: string;
  label: number;
  predicted: number;
  /** Null for a regression model, which has `value` instead of probabilities. */
  outcome: "correct" | "confused" | LabelError | null;
  probability: number | null;
  predicted_probability: number | null;
  value: number | null;
  /** All of the image's labels, for a multi-label model. */
  labels: number[] | null;
  predicted_labels: number[] | null;
};
type LabelError = "false_negative" | "false_positive";
type ConceptValue = [id: string, value: number];
/** An additive decomposition of a logit or a logit difference. */
type Breakdown = {
  total: number;
  baseline: number;
  unexplained: number;
  /** The id of the dominant concept, or null if no concept explains the total. */
  reason: string | null;
  concepts: ConceptValue[];
};
type Contrast = Breakdown & { photos: number; from_thumbnails: boolean };
/** A gallery of format 1 has only each concept's influence. */
type ClassBreakdown = { label: number } & (Breakdown | { concepts: ConceptValue[] });
type ImageDetail = GalleryImage & {
  sides: ClassBreakdown[];
  outlines: Record<string, string>;
  /** The confidence of each concept that contributes but is not seen. */
  unseen: Record<string, number>;
};
type ImageMatrix = { photos: GalleryImage[]; values: Record<string, number[]> };
/** A concept's patch also has the concept's `id` and its index (`place`) in that concept's patches. */
type Patch = { photo: number; box: number[]; id?: string; place?: number };
type PhraseMatches = {
  patches: (Patch & { presence: number; sure: boolean })[];
  without: number[];
  searched: number;
  photos: number;
};
type ErrorSummary = { label: number; wrong: number; pictures: number[] };
type Overview = {
  weak: (ErrorSummary & {
    photos: number;
    probability: number;
    missed: number;
    false_positives: number;
  })[];
  label_errors: (ErrorSummary & { outcome: LabelError; why: Breakdown | null })[];
  confusions: (ErrorSummary & { predicted: number; why: Contrast | null })[];
  reliance: ConceptEntry[];
};
type ConceptDetail = {
  main_entry: ConceptEntry | null;
  classes: ConceptEntry[];
  filters: [number, number][];
  patches: Patch[];
  together: { id: string; photos: number; of: number }[];
  /** Each pair is for the images with the concept, and for those without it. */
  accuracy: { label: number; images: [number, number]; accuracy: [number, number] }[];
};
type FilterDetail = { concepts: ConceptValue[]; examples: [number, [number, number]][] };
type DistinguishingConcept = { id: string; seen: [number, number] };
type Note = { name: string; text: string; hidden: boolean; merged_into: string };
type NoteKind = "concepts" | "groups";
type Notes = Record<NoteKind, Record<string, Note>>;

type StateKey =
  | "tab"
  | "measure"
  | "accuracy"
  | "classes"
  | "class"
  | "other"
  | "phrase"
  | "photo"
  | "versus"
  | "outlines"
  | "group"
  | "concept"
  | "pins"
  | "filter";
/**
 * A view renders a region's content. `stateKeys` lists the URL state that it depends on.
 * `updateSelection` updates the existing DOM where a full render would be slow.
 */
type View = {
  stateKeys: StateKey[];
  render: () => Child | Promise<Child>;
  updateSelection?: () => void;
};

type PlotlyPoint = { pointIndex: number; curveNumber: number; customdata: never };
type PlotlyEvent = { points: PlotlyPoint[]; event: MouseEvent; range?: { x: [number, number] } };
type PlotlyDiv = HTMLElement & { on(name: string, handler: (event: PlotlyEvent) => void): void };
declare const Plotly: {
  newPlot(node: HTMLElement, data: object[], layout: object, config: object): Promise<PlotlyDiv>;
  relayout(node: HTMLElement, changes: object): Promise<void>;
  purge(node: Element): void;
};
