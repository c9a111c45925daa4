import type { Progress, Stage } from '../../protocol/progress-record';

const RATE_WINDOW_MS = 5000;
const REPORT_EVERY_MS = 100;

/** Turns counts of elements into progress, a rate and the time left. */
export class Meter {
  private stage: Stage | undefined;
  private done = 0;
  private total = 0;
  waitingFor: string | null = null;
  /** The elements of all stages so far. */
  handled = 0;
  private readonly history: { at: number; handled: number }[] = [];
  private reportedAt = -Infinity;

  constructor(private readonly onProgress: (progress: Progress) => void) {}

  get progress(): Progress | undefined {
    const { stage, total, waitingFor } = this;
    if (!stage) return undefined;
    const oldest = this.history[0]!;
    const rate = Math.round(
      ((this.handled - oldest.handled) * 1000) / Math.max(1, performance.now() - oldest.at),
    );
    // A scan can repeat elements.
    const done = Math.min(this.done, total);
    // After the copy, every element is read once more to verify it.
    const left = total - done + (stage === 'copy' ? total : 0);
    return {
      stage,
      done,
      total,
      rate,
      timeLeftMs: rate > 0 ? Math.round((left / rate) * 1000) : null,
      waitingFor,
    };
  }

  begin(stage: Stage, total: number, done = 0): void {
    this.stage = stage;
    this.total = total;
    this.done = done;
    this.report();
  }

  add(elements: number): void {
    const endsStage = this.done < this.total && this.done + elements >= this.total;
    this.done += elements;
    this.handled += elements;
    if (endsStage) this.report();
    else this.reportIfDue();
  }

  wait(waitingFor: string | null): void {
    this.waitingFor = waitingFor;
    this.reportIfDue();
  }

  private reportIfDue(): void {
    if (this.stage && performance.now() - this.reportedAt >= REPORT_EVERY_MS) this.report();
  }

  private report(): void {
    const now = performance.now();
    this.reportedAt = now;
    this.history.push({ at: now, handled: this.handled });
    while (now - this.history[0]!.at > RATE_WINDOW_MS) this.history.shift();
    this.onProgress(this.progress!);
  }
}
