FROM shell
COPY ["odd/with space.txt", "/a folder/"]
COPY ["odd/naïve ü.txt", "/ünï/cödé"]
COPY odd/arr[[]0].txt odd/{a,b}.txt odd/\$cash /special/
COPY odd/na?ve* /one-character/
