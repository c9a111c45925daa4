/** The tests of a slow file are dealt out in turn to several processes. This is the present process's share of them. */
class Share {
  private part = 0;
  private parts = 1;
  private dealt = 0;

  /** Comes before a file is loaded. `part` counts from 0. */
  begin(part: number, parts: number) {
    this.part = part;
    this.parts = parts;
    this.dealt = 0;
  }

  takesNext() {
    return this.dealt++ % this.parts === this.part;
  }
}

export const share = new Share();
