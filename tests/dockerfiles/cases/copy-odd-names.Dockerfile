FROM shell
COPY ["odd/with space.txt", "/a folder/"]
COPY ["odd/naïve ü.txt", "/ünï/cödé"]
COPY odd/arr[[]0].txt /brackets/
COPY odd/{a,b}.txt /braces/
COPY odd/\$cash /dollar/
COPY odd/na?ve* /one-character/
COPY odd /all
