import { SingleBar } from 'cli-progress';
import type { Progress } from '../protocol/progress-record';
import { formatCount, formatDuration } from '../quantities';
import { neutralize } from '../redis/quoting';
import { printLines } from './output';

const LINE_EVERY_MS = 2000;

export function describeProgress({ stage, done, total, rate, timeLeftMs, waitingFor }: Progress): string {
  const parts = [
    `${stage} ${formatCount(done)}/${formatCount(total)} (${total > 0 ? Math.floor((done * 100) / total) : 100}%)`,
  ];
  if (rate > 0) parts.push(`${formatCount(rate)}/s`);
  if (timeLeftMs && !waitingFor) parts.push(`${formatDuration(Math.max(timeLeftMs, 1000))} left`);
  if (waitingFor) parts.push(`waiting: ${waitingFor}`);
  return parts.join(', ');
}

/** Progress on stderr: a bar on a terminal, plain lines elsewhere. */
export class ProgressDisplay {
  private bar: SingleBar | undefined;
  private stage: string | undefined;
  private printedAt = 0;

  readonly onProgress = (progress: Progress, subject?: string): void => {
    const text = `${subject ? `${subject}: ` : ''}${describeProgress(progress)}`;
    if (process.stderr.isTTY) return this.draw(progress, text);
    if ((subject || progress.stage === this.stage) && performance.now() - this.printedAt < LINE_EVERY_MS) {
      return;
    }
    [this.stage, this.printedAt] = [progress.stage, performance.now()];
    printLines(process.stderr, [text]);
  };

  /** For work whose size is not known. */
  onStatus(text: string): void {
    this.printedAt ||= performance.now();
    if (performance.now() - this.printedAt < LINE_EVERY_MS) return;
    this.printedAt = performance.now();
    printLines(process.stderr, [text]);
  }

  readonly onNotice = (notice: string): void => {
    this.stop();
    printLines(process.stderr, [notice]);
  };

  stop(): void {
    this.bar?.stop();
    this.bar = undefined;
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
