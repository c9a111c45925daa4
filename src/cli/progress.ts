import { SingleBar } from 'cli-progress';
import type { Progress } from '../protocol/progress-record';
import { formatCount, formatDuration } from '../quantities';
import { neutralize } from '../redis/quoting';
import { printLines, withTime } from './output';

const LINE_EVERY_MS = 2000;

export function describeProgress({ stage, done, total, rate, timeLeftMs, waitingFor }: Progress): string {
  const percent = total > 0 ? Math.floor((done * 100) / total) : 100;
  const parts = [`${stage} ${formatCount(done)}/${formatCount(total)} (${percent}%)`];
  if (rate > 0) parts.push(`${formatCount(rate)}/s`);
  if (timeLeftMs && !waitingFor) parts.push(`${formatDuration(Math.max(timeLeftMs, 1000))} left`);
  if (waitingFor) parts.push(`waiting: ${waitingFor}`);
  return parts.join(', ');
}

/** Progress on stderr: a bar on a terminal, plain lines elsewhere. */
export class ProgressDisplay {
  /** Starts each line with the time, for a command whose output is a log. */
  showsTimes = false;
  private bar: SingleBar | undefined;
  private stage: string | undefined;
  private printedAt = 0;

  /** `subject` names the key, where several are being moved. */
  readonly onProgress = (progress: Progress, subject?: string): void => {
    const text = subject ? `${subject}: ${describeProgress(progress)}` : describeProgress(progress);
    if (process.stderr.isTTY) {
      this.draw(progress, text);
      return;
    }
    // A new stage is printed at once, unless several keys are being moved: that would print a line for each stage of
    // each key.
    const isNewStage = !subject && progress.stage !== this.stage;
    if (!isNewStage && !this.isLineDue) return;
    this.stage = progress.stage;
    this.printLine(text);
  };

  /**
   * Prints a line of status now and then, for work whose size is not known. The first call only starts the clock, so
   * that quick work prints nothing.
   */
  onStatus(text: string): void {
    this.printedAt ||= performance.now();
    if (this.isLineDue) this.printLine(text);
  }

  readonly onNotice = (notice: string): void => {
    this.stop();
    this.print(notice);
  };

  stop(): void {
    this.bar?.stop();
    this.bar = undefined;
  }

  private get isLineDue(): boolean {
    return performance.now() - this.printedAt >= LINE_EVERY_MS;
  }

  private printLine(text: string): void {
    this.printedAt = performance.now();
    this.print(text);
  }

  private print(text: string): void {
    printLines(process.stderr, [this.showsTimes ? withTime(text) : text]);
  }

  private draw({ done, total }: Progress, text: string): void {
    const payload = { text: neutralize(text) };
    if (!this.bar) {
      this.bar = new SingleBar({
        format: '[{bar}] {text}',
        barsize: 20,
        clearOnComplete: true,
        gracefulExit: false,
        linewrap: true,
      });
      this.bar.start(total, done, payload);
    }
    this.bar.setTotal(total);
    this.bar.update(done, payload);
  }
}
