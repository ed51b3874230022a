// Response types for jobs, edits, audits and settings. See ../routes.py.

type JobKind = "bake" | "publish" | "test" | "audit" | "labels" | "repair" | "teach";
type Job = {
  id: string;
  kind: JobKind;
  source: string;
  state: "running" | "done" | "failed" | "cancelled";
  /** Set by the page while the server does not respond. */
  connectionError?: string;
  title: string;
  done: number;
  total: number;
  messages: string[];
  not_carried_over: string[];
  report: RepairReport | null;
  error: string | null;
  address: string | null;
  out: string | null;
  cancelling: boolean;
};
type ConceptEdit = { was: string; name: string; hidden: boolean; merged_into: string };
type BundleEdits = {
  name: string;
  path: string;
  related: string[];
  unmatched: string[];
  edits: Record<string, ConceptEdit>;
  published: { path: string; edits: Record<string, ConceptEdit> } | null;
};
type FindingKind = "shortcut" | "suspect" | "slice" | "confusion" | "label";
type Finding = {
  kind: FindingKind;
  class: string;
  advice: string | null;
  concepts: { id: string | null; name: string; present: boolean }[];
  /** The gallery indices of all its images. */
  images: number[];
  summary: string;
  effect: number;
  interval: [number, number];
  measure: string;
  concept_id: string | null;
  evidence: { file: string; caption: string; picture: string }[];
};
type Audit = {
  kinds: Record<FindingKind, { title: string; noun: string; definition: string }>;
  untested: Partial<Record<FindingKind, string>>;
  has_label_check: boolean;
  per_label: {
    label: string;
    positives: number;
    false_negatives: number;
    false_positives: number;
    precision: number | null;
    recall: number | null;
  }[];
  outdated: boolean;
  findings: Finding[];
};
type Settings = {
  model: string;
  weights: string;
  layer: string;
  classes: string[];
  images: string;
  concepts: string[];
  reference: string;
  words: string[];
  discover: boolean;
  discovery: Record<string, unknown>;
  tcav: Record<string, unknown>;
  drift_reference: string[];
  gallery: boolean;
  out: string;
};
type RepairGroup = {
  name: string;
  images: number;
  before: { accuracy: number };
  after: { accuracy: number };
  change_interval: [number, number];
};
/** It has no groups if there was nothing to repair. */
type RepairReport = {
  summary: string;
  reasons: string[];
  limits: string[];
  overall?: RepairGroup;
  classes?: RepairGroup[];
  groups?: RepairGroup[];
};
type AccuracyChange = {
  name: string;
  images: number;
  before: number;
  after: number;
  /** The 95% interval of `after` minus `before`. */
  interval: [number, number];
};
type Comparison = {
  parent: string;
  groups: (AccuracyChange & { is_worse?: boolean })[];
  fixed: number[];
  broken: number[];
};
