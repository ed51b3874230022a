"""The tasks that publish edits and teach a concept."""

from pydantic import Field

from conceptserve.baking.revisions.publish import publish_bundle
from conceptserve.bundle.gallery import Box, Patch
from conceptserve.bundle.taught_examples import TaughtExample
from conceptserve.explorer.jobs import ExplorerJob
from conceptserve.explorer.sessions import BundleSession, SessionRegistry
from conceptserve.explorer.tasks.base import BundleTask, attribute_errors
from conceptserve.sources.dataset import WindowImage


class PublishTask(BundleTask):
    def run(self, sessions: SessionRegistry, session: BundleSession, job: ExplorerJob) -> None:
        job.stage("Writing the bundle", 0)
        edits = session.notes.read_edits()
        bundle = publish_bundle(session.bundle, edits, self.out)
        self.open_output(sessions, session, job, bundle, edits)


class TeachTask(BundleTask):
    name: str
    category: str
    patches: list[Patch] = Field(max_length=1000)
    without: list[int] = Field([], max_length=1000)
    """The gallery indices of the negative examples."""

    def check(self, session: BundleSession) -> None:
        from conceptserve.baking.revisions.teach import create_taught_concept

        super().check(session)
        for index in (*self.without, *(patch.photo for patch in self.patches)):
            session.unedited_images.check_exists(index)
        with attribute_errors("name"):
            for bundle in (session.bundle, session.model.edited_bundle):
                create_taught_concept(bundle, self.name, self.category, model_labelled=False)

    def run(self, sessions: SessionRegistry, session: BundleSession, job: ExplorerJob) -> None:
        from conceptserve.baking.revisions.teach import create_taught_concept, teach_examples

        gallery = session.concept_queries.require_gallery()
        boxes: dict[int, tuple[Box, ...] | None] = dict.fromkeys(self.without)
        for patch in self.patches:
            boxes[patch.photo] = (*(boxes.get(patch.photo) or ()), patch.box)
        examples = [
            TaughtExample(WindowImage(gallery.get_thumbnail_path(index)), image_boxes)
            for index, image_boxes in boxes.items()
        ]
        bundle = session.bundle
        concept = create_taught_concept(bundle, self.name, self.category, model_labelled=False)
        result = teach_examples(session.model.explainer, concept, examples, self.out, job)
        job.note(result.summary)
        self.open_output(sessions, session, job, result.bundle)
